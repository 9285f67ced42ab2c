# Wikipedia, dictionaries, news, reviews and slang as one shuffled corpus of 128-token rows.
#
#   wdsprep write configs/corpus_mix.yaml --limit 100 -o out/trial   # The first rows, so only WikiText.
#   wdsprep write configs/corpus_mix.yaml
#   wdsprep report out/corpus_mix -o report.html
#
# Rows hold input_ids (in 32 bits, as Qwen 3's vocabulary needs), attention_mask and source. A row with a null or blank
# value in its template is dropped. HF_TOKEN may come from the environment or from a .env file.

tokenizer: {name: Qwen/Qwen3-8B, pad_token: "<|im_end|>"}  # Its eos_token. Replace both with --set tokenizer=NAME.
sources:
  wikitext103: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: train}
  wikitext103_held_out: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: [validation, test], into: validation}
  wikitext2: {hf: Salesforce/wikitext, config: wikitext-2-raw-v1, split: train}
  wikitext2_held_out: {hf: Salesforce/wikitext, config: wikitext-2-raw-v1, split: [validation, test], into: validation}
  dictionary: {hf: npvinHnivqn/EnglishDictionary, split: train, text: "{word}: {definition}"}
  wordnet: {hf: marksverdhei/wordnet-definitions-en-2021, split: train, text: "{Word}: {Definition}. Example: {Example}"}
  ag_news: {hf: fancyzhx/ag_news, split: train}
  imdb: {hf: stanfordnlp/imdb, split: train}
  rotten_tomatoes: {hf: cornell-movie-review-data/rotten_tomatoes, split: train}
  cnn_dailymail: {hf: abisee/cnn_dailymail, config: "3.0.0", split: train, text: "{article}"}
  yelp: {hf: Yelp/yelp_review_full, split: train}
  urban_dictionary: {hf: daspartho/urban_dictionary, split: train, text: "{word}: {definition}. Example: {example}"}
  slang: {hf: LM-Lexicon/Slang, split: train, text: "{term}: {definition}. Example: {context}"}
  genz_slang: {hf: MLBtrio/genz-slang-dataset, split: train, text: "{Slang}: {Description}. Example: {Example}"}
dedup: true  # The two WikiTexts overlap, and no validation text may stay in training.
# Only the start of an article is wanted, and the summary says how much is cut. --set sequence.mode=pack keeps it all.
sequence: {mode: pad, length: 128, overflow: truncate}
output: ../out/corpus_mix
