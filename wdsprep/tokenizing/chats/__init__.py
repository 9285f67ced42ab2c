"""Chats to ids and a loss mask. docs/chat.md gives the rule and the method.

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
