"""Chats to ids and a loss mask. What is learnt runs from each generation prompt through the stop token:

    an end mark (ChatML, Llama, Gemma)            <start>assistant\\n[Hello.<end>]\\n
    the next speaker stops the model (GLM)        <assistant>[Hello.<user>]
    two end marks, and a header after (Command A) <bot>[<say>Hello.<said><eot>]<turn><bot>
    the prompt ends before a channel (gpt-oss)    <start>assistant[<channel>final<message>Hello.<return>]
    the prompt opens the reasoning (Qwen 3.5)     <think>\\n[Low tide.</think>Hello.<end>]
    an eos follows the finished chat (Phi)        [Hello.<end>]\\n<eos>

A template's {% generation %} marks are followed where it has them. An answer's words are never searched for.

template.py        renders a chat with transformers, and shows by sentinels where each message went
adapter.py         gives a chat's calls, reasoning and roles the forms that one template expects
frame.py           learns from a probe chat what the template prints around an answer
turns.py           finds the answers in a rendered chat
masking.py         joins these steps for one template, and notes what it left out
control_tokens.py  tokenizes the text, so that no message can forge a control token
offsets.py         says where each token lies in the text
encoder.py         runs all of this on one chat

That is the careful way. These give the same results faster:

batches.py         tokenizes a batch through the back end, and checks a sample against the careful way
plain_chats.py     reads a mask off one rendering, where that is the probe's with other contents
"""
