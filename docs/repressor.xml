<?xml version="1.0" encoding="UTF-8"?>
<!-- A gene whose protein P represses the transcription of its own mRNA M.
     Amounts are in molecules and time is in minutes. The numbers are illustrative. -->
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2">
  <model id="repressor" substanceUnits="item" extentUnits="item">
    <listOfCompartments>
      <compartment id="cell" size="1" constant="true"/>
    </listOfCompartments>
    <listOfSpecies>
      <species id="M" compartment="cell" initialAmount="0" hasOnlySubstanceUnits="true"
               boundaryCondition="false" constant="false"/>
      <species id="P" compartment="cell" initialAmount="0" hasOnlySubstanceUnits="true"
               boundaryCondition="false" constant="false"/>
    </listOfSpecies>
    <listOfParameters>
      <parameter id="alpha" value="2" constant="true"/>
      <parameter id="K" value="30" constant="true"/>
      <parameter id="beta" value="0.5" constant="true"/>
      <parameter id="mu" value="0.1" constant="true"/>
    </listOfParameters>
    <listOfReactions>
      <reaction id="transcribe" reversible="false">
        <listOfProducts>
          <speciesReference species="M" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <listOfModifiers>
          <modifierSpeciesReference species="P"/>
        </listOfModifiers>
        <kineticLaw>
          <!-- alpha / (1 + (P / K)^4) -->
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><divide/>
              <ci>alpha</ci>
              <apply><plus/>
                <cn>1</cn>
                <apply><power/><apply><divide/><ci>P</ci><ci>K</ci></apply><cn>4</cn></apply>
              </apply>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="translate" reversible="false">
        <listOfProducts>
          <speciesReference species="P" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <listOfModifiers>
          <modifierSpeciesReference species="M"/>
        </listOfModifiers>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>beta</ci><ci>M</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="degrade_M" reversible="false">
        <listOfReactants>
          <speciesReference species="M" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>mu</ci><ci>M</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="degrade_P" reversible="false">
        <listOfReactants>
          <speciesReference species="P" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply><times/><ci>mu</ci><ci>P</ci></apply>
          </math>
        </kineticLaw>
      </reaction>
    </listOfReactions>
  </model>
</sbml>
