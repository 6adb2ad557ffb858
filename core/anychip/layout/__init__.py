"""How the ranks are arranged, and a model and its optimizer as they are placed on them."""
