"""Chats to ids and a loss mask. docs/chat.md gives the rule and the method.

layouts.py   reads a chat as other tools store it
forms.py     gives its calls, reasoning and roles the forms that one template expects
sandbox.py   runs a template as transformers does; renderers.py checks that it does
template.py  renders the chat, with pins that show where each message went
frame.py     learns from a probe what the template prints around an answer
turns.py     finds the answers in the rendered chat
masking.py   joins these steps for one template, and notes what it left out
encoder.py   tokenizes the text, so that no message can forge a control token; offsets.py gives its tokens' places

That is the careful way, a chat at a time. These give the same results faster:

batches.py   tokenizes a batch through the back end, and checks a sample against the careful way
stencils.py  reuses one mask for all plain chats of a shape; watching.py shows when the template allows that
spelling.py  places tokens in their text by their lengths
"""
