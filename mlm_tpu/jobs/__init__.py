"""What each command does, by putting the other packages together."""
