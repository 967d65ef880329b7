"""Plans under review: their storage, edit history, frames and routes."""
