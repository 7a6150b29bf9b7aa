"""`audit` finds out which criterion, if any, follows the failures of one model."""
