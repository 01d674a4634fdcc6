"""Random studies, and the populations that they come from. Nothing here imports pmjoint."""
