"""The status page: its files, the recent traffic that it shows, and the form to try a request."""
