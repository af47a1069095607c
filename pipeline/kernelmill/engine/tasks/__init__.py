"""What a judge does for each request of the engine: values in, a record out."""
