# anychip train examples/tickets.yaml
task: text-classification
model: sentence-transformers/all-MiniLM-L6-v2
train_file: data/tickets-train.csv
eval_file: data/tickets-eval.csv
learning_rate: 2e-4
effective_batch_size: 12
num_train_epochs: 3
