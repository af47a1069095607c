"""How far a right result may lie from the oracle, and the comparison itself."""
