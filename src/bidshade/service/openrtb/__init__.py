"""OpenRTB requests, responses and notices."""
