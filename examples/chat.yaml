# Teaches a small chat model to staff a support desk and call its tools:
#   anychip train examples/chat.yaml
task: causal-lm
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/chats-train.jsonl
eval_file: data/chats-eval.jsonl
messages_column: messages
# This model's own template leaves out tools and the calls to them.
chat_template: chat.jinja

lora_rank: 16

num_train_epochs: 3
effective_batch_size: 6
learning_rate: 1e-3
warmup_steps: 3
eval_on_start: true
eval_steps: 10
save_steps: 10
