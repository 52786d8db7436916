"""What people read: tables of scores, and the answers to a search."""
