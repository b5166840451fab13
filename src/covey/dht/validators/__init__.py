"""What a record must satisfy: signatures, schemas, and checks of a user's own."""
