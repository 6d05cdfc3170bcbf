"""What each tenant may take of the server, and what it has used."""
