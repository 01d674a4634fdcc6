"""The true answers, by brute force under the true parameters. Nothing here imports pmjoint."""
