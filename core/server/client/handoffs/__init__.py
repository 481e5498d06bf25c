"""The frontend's part in prefill/decode disaggregation: pairing each request with the same one on the other worker."""
