"""`tune`: records a program's forward passes, and replays them with products in 8 bits."""
