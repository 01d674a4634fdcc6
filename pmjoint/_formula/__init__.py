"""The formula language, and the design columns that it makes."""
