"""What commands print, and the SQL shell."""
