"""Our V against the model's own, for every type of Transformers model and of PEFT adapter."""
