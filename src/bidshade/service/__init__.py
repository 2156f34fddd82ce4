"""The bid-shading service: the HTTP and OpenRTB APIs, learning from notices, reporting and storage."""
