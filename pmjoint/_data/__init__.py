"""Users' tables, checked and put in order."""
