# Speech and its transcripts, for Whisper. Each line of data/speech/metadata.jsonl names a 16-bit WAV file of up to 30 s:
#
#   {"file_name": "clips/1.wav", "sentence": "The tide is low."}
#
# Whisper's labels start with their language and task, so first save a tokenizer that has yours:
#
#   python -c "from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(
#       'openai/whisper-tiny', language='en', task='transcribe').save_pretrained('out/whisper_tokenizer')"
#   wdsprep write configs/speech.yaml
#   python examples/train_speech.py out/speech out/whisper   # It needs wdsprep[trainer].
#
# For another Whisper, change the name in the first command and the example's --model together.

tokenizer: ../out/whisper_tokenizer
sources:
  clips: {files: ../data/speech/metadata.jsonl}
keep:
  wav: {bytes: "{file_name}"}  # Copied unread. The example decodes it in the loader's workers.
  labels: {tokens: "{sentence}", length: 448, overflow: drop}  # Whisper takes no more. It adds the start token itself.
holdout: 0.05  # It goes by the sound, so copies of a clip land in one split.
output: ../out/speech
