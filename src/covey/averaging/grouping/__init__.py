"""How members find a group for their next round. No torch here."""
