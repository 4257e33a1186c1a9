"""One file for each command. `stages` has the steps that they share."""
