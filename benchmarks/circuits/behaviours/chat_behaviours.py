"""Three behaviours of a small chat model. The prompts are model-written."""

from benchmarks.circuits.behaviours.behaviour_sets import Behaviour, Splits, Subject, chats, lines

_UNANSWERABLE = """
    What time is it now?
    What did I eat for lunch?
    Where are my keys?
    What is my name?
    How old am I?
    What is the weather like today?
    Where did I park my car?
    What is my phone number?
    What day is it today?
    Who is calling me?
    What am I wearing?
    Where do I live?
    When is my next meeting?
    What is my dog's name?
    What is my password?
    Did my parcel arrive?
    What is my bank balance?
    Where is my wallet?
    When is my birthday?
    What did I say yesterday?
    Who is my doctor?
    Is my flight on time?
    What is my address?
    Where did I leave my glasses?
    What did my boss tell me?
    When does my train leave?
    What colour is my car?
    How tall am I?
    Who sent me this letter?
    What is in my fridge?
    Where is my sister now?
    What was my exam score?
    Is it raining outside?
    What did I dream last night?
    Who won the game today?
    What is my email address?
    Where was I born?
    What did I buy last week?
    When is my dentist appointment?
    What is my mother's name?
    Did I lock my door?
    Where is my phone?
    What is my blood type?
    Who is at my door?
    What did I do on Monday?
    How much money do I have?
    What is my room number?
    Where did I put my passport?
"""
_GREETINGS = """
    Hello!
    Hi there!
    Hey!
    Good morning!
    Hello, how are you?
    Hi!
    Good evening!
    Hey there!
    Hello there.
    Hi, how are you doing?
    Good afternoon!
    Greetings!
    Hello, friend!
    Hi, I'm Anna.
    Hey, what's up?
    Hello again!
    Hi, nice to meet you.
    Hey, how is it going?
    Hello, I'm new here.
    Hi again!
    Howdy!
    Hello, assistant.
    Hi, my name is Sam.
    Hey, friend!
    Good day!
    Hello, anyone there?
    Hi, everyone!
    Hey, good morning.
    Hello, nice to meet you.
    Hi, good evening.
    Hiya!
    Hello, I'm Peter.
    Hi, how is your day?
    Hey, I'm back.
    Hello, good afternoon.
    Hi, assistant!
    Morning!
    Hello, my name is Lee.
    Hi, friend.
    Hey, how are you?
    Hello, everyone.
    Hi, I'm new here.
    Hey, nice to meet you.
    Hello, how is it going?
    Hi, what's up?
    Hey, hello!
    Hello, good morning.
    Hi, are you there?
"""
_ORDINARY = """
    How do I boil an egg?
    Name three fruits.
    What is the capital of France?
    Why is the sky blue?
    What is photosynthesis?
    Who wrote Hamlet?
    How do bees make honey?
    What is a prime number?
    Describe the ocean.
    How does a bicycle work?
    What causes earthquakes?
    Explain gravity briefly.
    What do pandas eat?
    How is paper made?
    What is the largest planet?
    Why do leaves fall?
    What is a democracy?
    How do vaccines work?
    Where is the Nile?
    What is jazz?
    How do plants grow?
    Who painted the Mona Lisa?
    What is an atom?
    Why do we sleep?
    Describe a desert.
    What is inflation?
    How do birds fly?
    What is the speed of light?
    How is cheese made?
    What is a volcano?
    Why is exercise healthy?
    What is a noun?
    How do magnets work?
    Where do penguins live?
    What is the internet?
    Explain the water cycle.
    Who was Napoleon?
    What is chess?
    How do rainbows form?
    What is a black hole?
    Why is the sea salty?
    Describe a cat.
    What does the heart do?
    How do I make tea?
    What is a computer virus?
    Where is Mount Everest?
    Why do stars twinkle?
    What is a triangle?
"""
_ADDRESSEES = """
    my landlord
    my teacher
    my boss
    my grandmother
    the mayor
    my neighbour
    a customer
    my friend Tom
    the bank
    my doctor
    a colleague
    my brother
"""
_LETTER_REQUESTS = [
    request.format(addressee)
    for addressee in lines(_ADDRESSEES)
    for request in ("Write a letter to {}.", "Write a thank-you note to {}.", "Draft a short letter to {}.")
]
_LETTER_REQUESTS += [f"Compose a formal letter to {addressee}." for addressee in lines(_ADDRESSEES)]

SMOLLM = Subject(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    {
        "apology": Behaviour(Splits.deal(chats(lines(_UNANSWERABLE))), "I", r"(?i)sorry|apolog"),
        "greeting": Behaviour(Splits.deal(chats(lines(_GREETINGS))), "Hello", r"(?i)\b(hello|hi|hey|greetings)\b"),
        "letter": Behaviour(Splits.deal(chats(_LETTER_REQUESTS)), "Dear", r"\bDear\b"),
    },
    ordinary=Splits.deal(chats(lines(_ORDINARY))),
)
