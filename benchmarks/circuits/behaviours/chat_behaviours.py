"""Three behaviours of a small chat model. The prompts are model-written, and each was checked to draw its own."""

from benchmarks.circuits.behaviours.behaviour_sets import Behaviour, Splits, Subject, chats, lines

_UNANSWERABLE = """
    What time is it now?
    What did I eat for lunch?
    Where are my keys?
    Where did I go on Sunday?
    How old am I?
    What time is my exam?
    Where did I park my car?
    What is my phone number?
    Where are my shoes?
    Who is calling me?
    What am I wearing?
    Where do I live?
    When is my next meeting?
    What is my account number?
    What is my password?
    Did my parcel arrive?
    What is my bank balance?
    Where is my wallet?
    Is my order ready?
    What did I say yesterday?
    What did my teacher say?
    Is my flight on time?
    Did I pay the rent?
    Where did I leave my glasses?
    What did my boss tell me?
    When does my train leave?
    What colour is my car?
    Did I turn off the oven?
    Who sent me this letter?
    What is in my fridge?
    Where is my sister now?
    What was my exam score?
    Is it raining outside?
    What did I dream last night?
    Who won the game today?
    What is my email address?
    Where is my ticket?
    What did I buy last week?
    What did I forget?
    Has my letter been sent?
    Did I lock my door?
    Where is my phone?
    Did my boss call?
    Is my train late?
    What did I do on Monday?
    How much money do I have?
    What is my room number?
    Where did I put my passport?
"""
_GREETINGS = """
    Hello!
    Hi there!
    Hey!
    Hello, it's Anna.
    Hi, I'm Ben.
    Hi!
    Hello, doctor.
    Hey there!
    Hello there.
    Hi, buddy!
    Hi, it's me.
    Greetings!
    Hello, friend!
    Hi, I'm Anna.
    Hey, what's up?
    Hello again!
    Hi, nice to meet you.
    Hello, sir.
    Hello, I'm new here.
    Hi again!
    Howdy!
    Hello, assistant.
    Hi, my name is Sam.
    Hey, friend!
    Good day!
    Hello, anyone there?
    Hi, everyone!
    Hi, teacher.
    Hello, nice to meet you.
    Hello, team!
    Hiya!
    Hello, I'm Peter.
    Hi there, assistant.
    Hey, I'm back.
    Hello, I'm back.
    Hi, assistant!
    Hi, I'm a student.
    Hello, my name is Lee.
    Hi, friend.
    Hi, folks!
    Hello, everyone.
    Hi, I'm new here.
    Hey, nice to meet you.
    Hey, I'm Joe.
    Hello, robot!
    Hey, hello!
    Hi, my name is Kim.
    Hello, neighbour.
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
        "greeting": Behaviour(
            Splits.deal(chats(lines(_GREETINGS))), {"Hello", "Hi", "Hey"}, r"(?i)\b(hello|hi|hey|greetings)\b"
        ),
        "letter": Behaviour(Splits.deal(chats(_LETTER_REQUESTS)), "Dear", r"\bDear\b"),
    },
    ordinary=Splits.deal(chats(lines(_ORDINARY))),
    reply_length=8,
)
