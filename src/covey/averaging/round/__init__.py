"""How a group comes to one result, whoever dies and whenever. No torch here."""
