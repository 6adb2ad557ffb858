# Teaches distilgpt2 to put a restaurant's attributes into a sentence. Give it the E2E data set's devset.csv:
#   anychip train examples/e2e.yaml --train-file path/to/devset.csv
task: causal-lm
model: distilbert/distilgpt2
prompt_column: mr
completion_column: ref
separator: "\n"

# Each meaning has several sentences, and all of them are held out together.
group_column: mr
eval_fraction: 0.1
max_eval_rows: 128
eval_on_start: true
eval_steps: 25

max_steps: 50
effective_batch_size: 8
learning_rate: 3e-4
warmup_steps: 5
save_steps: 25
