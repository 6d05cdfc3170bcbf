"""The console's pages, which the browser gets as they are. They use only the public routes."""
