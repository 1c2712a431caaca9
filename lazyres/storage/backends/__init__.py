"""One backend a module, each with an `open_backend(url, options, is_folder)`."""
