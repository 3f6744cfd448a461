"""The web page that shows threads, and the routes that only it needs."""
