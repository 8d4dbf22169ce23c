"""How ranks work together: the world, meetings, votes, and sending bytes from one rank to the others."""
