<?xml version="1.0" encoding="UTF-8"?>
<adag xmlns="http://pegasus.isi.edu/schema/DAX" version="2.1" name="diamond" jobCount="99">
  <job id="début" name="split" runtime="1.5">
    <uses file="left.in" link="output" size="100"/>
    <uses file="right.in" link="output" size="200"/>
  </job>
  <job id="left" name="map" runtime="10">
    <uses file="left.in" link="input" size="111"/>
    <uses file="left.out" link="output" size="30"/>
  </job>
  <job id="right" name="map" runtime="2.5">
    <uses file="right.in" link="input" size="200"/>
    <uses file="right.out" link="output" size="4000"/>
  </job>
  <job id="end" name="join" runtime="3">
    <uses file="left.out" link="input" size="30"/>
    <uses file="right.out" link="input" size="4000"/>
    <uses file="notes.txt"/>
  </job>
  <child ref="left"><parent ref="début"/></child>
  <child ref="right"><parent ref="début"/></child>
  <child ref="end"><parent ref="left"/></child>
  <child ref="end"><parent ref="right"/><parent ref="left"/></child>
</adag>
