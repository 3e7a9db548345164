"""What commands and peers need to call an agent."""
