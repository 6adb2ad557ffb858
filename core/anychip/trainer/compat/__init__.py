"""Every private name of transformers or accelerate that anychip touches. A test fails when one moves."""
