"""The PyMC back end. Importing it imports PyMC."""
