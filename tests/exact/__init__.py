"""Random models whose posteriors are known exactly, and the score of a fit against them."""
