"""The public port: it checks each request, asks for its model, and passes the bytes on."""
