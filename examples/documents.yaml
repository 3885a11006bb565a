# trl-ext synth examples/documents.yaml --task "..." --documents manual.pdf --output_dir outputs/data
teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
with_passage: true  # a few dozen rows can teach reading, but not recall
answer_style: Answer in one short sentence.
chunk_size: 500
max_tokens: 96
test_share: 0.25
stages:
  - deduplicate
  - ground
  - vote: {votes: 2}
