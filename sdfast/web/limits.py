"""What one visitor can ask of the server, besides the ranges of `Request`. docs/serving.md lists them."""

UPLOAD_MB = 32
CACHE_MB = 256  # the API's uploads and results; the page keeps no files
MEGAPIXELS = 16  # of all the pictures of one request
WAITING_JOBS = 16
WAITING_UPLOADS = 4
LOADING_MODELS = 4
LORAS = 8  # picked for one picture
LORA_STRENGTH = 2  # either way
COMPARISON_RUNS = 30
