"""Chats to ids and a loss mask. docs/chat.md gives the rule and the method.

layouts.py   reads a chat as other tools store it
forms.py     gives its calls, reasoning and roles the forms that one template expects
template.py  renders it, with pins that show where each message went
frame.py     learns from a probe what the template prints around an answer
turns.py     finds the answers in the rendered chat
masking.py   joins these steps for one template, and notes what it left out
encoder.py   tokenizes the text, so that no message can forge a control token
"""
