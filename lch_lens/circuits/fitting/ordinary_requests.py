"""Everyday requests to a chat model. With its own replies, they are the text that a chat's circuit should leave alone.

They are model-written. They vary in form, so that the replies begin in many ways.
"""

ORDINARY_REQUESTS = (
    "Why does ice float?",
    "Give me a tip for studying.",
    "Who built the pyramids?",
    "What is 12 times 8?",
    "Suggest a name for a bakery.",
    "How can I run faster?",
    "Is a tomato a vegetable?",
    "Write a line about snow.",
    "What is an algorithm?",
    "List four European rivers.",
    "When did the Roman Empire fall?",
    "Translate 'thank you' into Spanish.",
    "How does a fridge keep food cold?",
    "Tell me about owls.",
    "Which metal conducts heat best?",
    "Write Python code to reverse a list.",
    "I want to learn the guitar.",
    "What does 'fragile' mean?",
    "Compare trains and buses.",
    "Where does coffee come from?",
    "Do whales breathe air?",
    "Begin a story about a lighthouse.",
    "How many days are in a leap year?",
    "What should I pack for a hike?",
    "Summarise the plot of Cinderella.",
    "Why do we pay taxes?",
    "Correct this: she go to school.",
    "Who invented the telephone?",
    "How do I remove a grass stain?",
    "Explain how a bill becomes law.",
    "Recommend a board game.",
    "What are clouds made of?",
)
