# Wikipedia, dictionaries, news, reviews and slang as one shuffled corpus. See docs/workflows/corpus_mix.md.
tokenizer: {name: Qwen/Qwen3-8B, pad_token: "<|im_end|>"}  # Its eos_token.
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
sequence: {mode: pad, length: 128, overflow: truncate}  # Only the start of an article or a review is wanted.
output: ../out/corpus_mix
