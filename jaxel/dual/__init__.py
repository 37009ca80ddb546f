"""The inner problem: from moments `g` to the weights that balance them."""
