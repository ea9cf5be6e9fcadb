"""What visitors can ask of the server, besides the ranges of `Request`. docs/serving.md lists them."""

UPLOAD_MB = 32
CACHE_MB = 256  # the uploads and results of `/generate`, which Gradio hands out as files
MEGAPIXELS = 16  # of all the pictures of one request
WAITING_JOBS = 32
WAITING_UPLOADS = 4
LOADING_MODELS = 4
LORAS = 8  # picked for one picture
LORA_STRENGTH = 2  # either way
COMPARISON_RUNS = 30
SHARED_BATCH = 4  # pictures. Each size of batch records its own graphs, and larger ones gain little
