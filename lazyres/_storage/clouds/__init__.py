"""Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub, on lazyres's HTTP client.

Each service's fsspec filesystem interprets the options and finds the credentials, but sends no
request for data. So these URLs have the timeouts, retries, hedging and limits of any other.

- `settings` gives that filesystem, once for all of a worker's fields.
- `bucket` has what `google` and `azure` have in common.
- `hub` reads the Hub as a web server, and `targets` shares its redirects among workers.
"""
