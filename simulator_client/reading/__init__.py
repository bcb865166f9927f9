"""Users' files as text, numbers, documents and tables, however they were saved."""
