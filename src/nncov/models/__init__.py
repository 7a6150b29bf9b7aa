"""Loading models, and feeding them."""
