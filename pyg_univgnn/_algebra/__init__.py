"""What each operator means, and how it is planned. Nothing here imports torch."""
