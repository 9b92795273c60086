"""The operator console and the metrics endpoint, on aiohttp in the service's event loop."""
