"""Small published models, which the tests marked `hub` download."""

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
