"""From TTIR to the engine's instructions. A rule for each kind of op, and an error for the rest."""
